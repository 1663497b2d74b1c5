"""Optimizer update rules and learning rate schedules, written in graph ops."""
