"""The configuration file. One definition of each setting drives parsing, checks and the schema."""
