"""Idle steps that are put off until a row is next needed."""
