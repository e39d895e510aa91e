"""The back ends, which carry out lookups and steps. Each folder is one, and names it `BACKEND`."""
