"""Deferral: idle steps are put off until a row is next needed."""
