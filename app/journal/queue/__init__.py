"""The queues' part of the database: what is stored, when it is due, and which file holds it.

Each function that writes is a step of a journal's transaction, and takes `Transaction.lock`. So
the changes to the queues happen one after another, whichever replica makes them.
"""
