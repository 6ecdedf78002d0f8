"""Results for people to read: lines for a terminal, RESULTS.md and report.html."""
