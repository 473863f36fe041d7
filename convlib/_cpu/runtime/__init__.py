"""Threads, task scheduling, and the memory of workspaces and outputs."""
