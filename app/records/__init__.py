"""Records, and the views through which formats read them."""
