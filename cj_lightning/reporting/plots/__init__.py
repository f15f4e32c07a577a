"""Matplotlib figures of an `AuditResult`. Each function depends on its arguments only and never uses pyplot."""
