"""Alert selection under a budget, and cases, reasons, evidence and verdicts."""
