"""All SQL on the catalogue, with one module per concern.

A function that reads takes a `Reader`: a store or a commit. One that writes takes the caller's
commit, so that the caller decides what is atomic.

Statements that run for every span are module constants, since building one costs more than
running it.
"""
