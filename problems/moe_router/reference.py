"""Each token's best experts within its best groups of experts, in any order, and their weights.

An expert's score is the sigmoid of its logit. A bias steers the choice, and has no part in the weights.
A group is as good as the sum of its two best experts.
"""

import torch
from torch import nn

tokens = 7
experts = 60
groups = 5
kept_groups = 3
k = 6

TOTAL_WEIGHT = 2.5


class Model(nn.Module):
    def __init__(self, groups, kept_groups, k, total_weight):
        super().__init__()
        self.groups, self.kept_groups, self.k, self.total_weight = groups, kept_groups, k, total_weight

    def forward(self, logits, bias):
        scores = logits.float().sigmoid()
        biased = (scores + bias).unflatten(1, (self.groups, -1))
        merits = group_merits(biased)
        kept = merits.topk(self.kept_groups, dim=1, sorted=False).indices
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter_(1, kept, False)
        eligible = biased.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
        chosen = eligible.topk(self.k, dim=1, sorted=False).indices
        return weights_of(chosen, scores, self.total_weight), chosen


def group_merits(biased):
    return biased.topk(2, dim=2).values.sum(dim=2)


def weights_of(chosen, scores, total_weight):
    shares = scores.gather(1, chosen)
    return shares * (total_weight / (shares.sum(dim=1, keepdim=True) + 1e-20))


def check_output(inputs, output, expected):
    """Groups may tie, and so may experts. A choice is right if some way to break the ties leads to it."""
    (logits, bias), (weights, chosen) = inputs, output
    require((chosen >= 0) & (chosen < experts), "an expert's number is out of range")
    require(chosen.sort(dim=1).values.diff(dim=1) > 0, "an expert is chosen twice")

    scores = logits.float().sigmoid()
    biased = scores + bias
    rounding = 2e-6 * (1 + bias.abs().max())  # values as close as this count as tied
    merits = group_merits(biased.unflatten(1, (groups, -1)))
    last_merit = merits.topk(kept_groups, dim=1).values[:, -1:]
    may_be_kept = merits >= last_merit - rounding
    must_be_kept = (merits > last_merit + rounding).scatter(1, chosen // (experts // groups), True)
    require(may_be_kept | ~must_be_kept, "an expert is not from one of the best groups")
    require(must_be_kept.sum(dim=1) <= kept_groups, "the experts need too many of the tied groups")

    # A group cannot have been kept if it has an expert left over that beats a chosen one.
    left_over = biased.scatter(1, chosen, -torch.inf).unflatten(1, (groups, -1)).amax(dim=2)
    may_be_kept &= left_over <= biased.gather(1, chosen).amin(dim=1, keepdim=True) + rounding
    require(may_be_kept | ~must_be_kept, "a better expert is passed over")
    require(may_be_kept.sum(dim=1) >= kept_groups, "a better expert in a tied group is passed over")

    right_weights = weights_of(chosen, scores, TOTAL_WEIGHT)
    require(weights.isclose(right_weights, rtol=1e-4, atol=1e-5), "a weight is not that of its expert")


def require(holds, fault):
    wrong = (~holds).reshape(len(holds), -1).any(dim=1).nonzero()
    assert not len(wrong), f"{fault} for {len(wrong)} of {len(holds)} tokens, first for token {int(wrong[0])}"


def get_inputs():
    # Training moves the bias in equal steps. With logits in bfloat16, that makes for exact ties.
    return [torch.randn(tokens, experts).bfloat16(), torch.randint(-4, 5, (experts,)) / 32]


def get_init_inputs():
    return [groups, kept_groups, k, TOTAL_WEIGHT]
