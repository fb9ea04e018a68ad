"""`score_mod`. No op can take a function, so this is plain torch code that Dynamo traces.

It imports Dynamo, which takes a second: import it only for a call that needs it.
"""

from attnfuse.score_mod.choice import call_with_score_mod, explain_score_mod

__all__ = ["call_with_score_mod", "explain_score_mod"]
