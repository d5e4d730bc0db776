"""Readers and batch builders."""
