"""The scheduler, the searches, their requests and their settings. They know no family."""
