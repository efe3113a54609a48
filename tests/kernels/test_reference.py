"""The reference against dense attention that knows nothing of blocks."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from testbed.kernels import reference
from tests.kernels.cases import CASES, TOLERANCE, assert_close, make_inputs


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_reference_matches_dense_causal_attention(case, dtype):
    inputs = make_inputs(case, dtype)
    query_lens, seq_lens = map(list, zip(*case.lengths, strict=True))

    expected = []
    for query, keys, values in zip(
        inputs.query.split(query_lens),
        inputs.keys.split(seq_lens),
        inputs.values.split(seq_lens),
        strict=True,
    ):
        if not len(keys):
            expected.append(torch.zeros_like(query))
            continue
        whole_query = torch.cat([query.new_zeros(len(keys) - len(query), *query.shape[1:]), query])
        by_head = (tensor.double().transpose(0, 1) for tensor in (whole_query, keys, values))
        seen = torch.ones(len(keys), len(keys), dtype=torch.bool).tril().triu(1 - (case.window or len(keys)))
        dense = scaled_dot_product_attention(*by_head, seen, enable_gqa=True)
        expected.append(dense.transpose(0, 1)[-len(query) :])

    assert_close(inputs.attend(reference), torch.cat(expected).to(dtype), case)
