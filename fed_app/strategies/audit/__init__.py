"""Tests one model for a backdoor on clean samples, without knowing the attack, and repairs it."""

from .auditor import AuditError, AuditResult, Finding, audit_model
from .patterns import Pattern
from .removal import repair_backdoors

__all__ = ["AuditError", "AuditResult", "Finding", "Pattern", "audit_model", "repair_backdoors"]
