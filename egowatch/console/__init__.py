"""The web console for analysts, the replay report and terminal output."""
