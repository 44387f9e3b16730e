"""All of `Auto`'s mathematics. `rule.py` has the step, in the order of docs/method.md."""
