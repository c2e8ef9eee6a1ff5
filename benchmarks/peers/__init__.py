"""The peer libraries, each configured as its documentation recommends."""
