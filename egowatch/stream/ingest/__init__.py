"""From files and messages to validated events in the event buffer."""
