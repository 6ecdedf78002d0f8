"""Until its users have moved."""

from speechlm.scoring.report.summary import as_markdown, summary_lines  # noqa: F401
