"""The stages from rows to an `AuditResult`, shared by every entry point."""
