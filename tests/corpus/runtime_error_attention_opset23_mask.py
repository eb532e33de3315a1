"""At opset 23, attention with a padding mask that broadcasts over queries is rejected by ONNX
Runtime's Attention kernel."""

import torch

EXPECT = {
    "verdict": "fail",
    "op": "aten.scaled_dot_product_attention",
    "kind": "runtime-error",
    "needs": "example",
    "torch": ["2.13", "2.16"],
    "source": "own",
}


class Model(torch.nn.Module):
    def forward(self, x, mask):
        x = x * 2
        y = torch.nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return y + 1


def build():
    torch.manual_seed(0)
    args = (
        torch.randn(2, 2, 3, 4),
        torch.tensor([[[[True, True, False]]], [[[True, False, False]]]]),
    )
    return Model().eval(), args, {"opset_version": 23}
