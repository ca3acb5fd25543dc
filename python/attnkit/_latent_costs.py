"""Which of MLA's two forms is cheaper.

*Absorbed* attention multiplies each query by the projection and runs on the cached latent rows. *Expanded*
attention projects every latent row to each head's key and value, which are shorter.
"""

from typing import Any, NamedTuple

import numpy as np


class LatentSizes(NamedTuple):
    rank: int
    plain: int  # the channels of a head's key that come from the latent
    rotated: int
    value: int

    def saved_by_expanding(self, queries: Any, length: Any, top_k: int | None = None) -> Any:
        """The multiplications that one head saves, for a sequence or for each of an array of them."""
        seen = length - queries / 2
        chosen = seen if top_k is None else np.minimum(seen, top_k)
        projection = self.rank * (self.plain + self.value)
        expanded = length * projection + queries * seen * (self.plain + self.rotated + self.value)
        return queries * (projection + chosen * (2 * self.rank + self.rotated)) - expanded
