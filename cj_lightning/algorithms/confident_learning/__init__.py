"""Thresholds, the confident joint and the pruning rules of Northcutt, Jiang and Chuang, JAIR 70 (2021)."""
