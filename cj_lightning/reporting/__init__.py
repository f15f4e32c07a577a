"""An `AuditResult` as text, files, plots and the review page."""
