"""Intercepts the attention function that every transformers attention module calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import AttentionInterface


@dataclass
class Call:
    """One call's arguments. Tensors are [batch, head, token, channel]; the mask is additive."""

    function: Callable[..., tuple[Tensor, Any]]
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]

    def run(self) -> Tensor:
        """The attended values, as [batch, token, head, channel]."""
        tensors = (self.query, self.key, self.value, self.mask)
        return self.function(self.module, *tensors, **self.options)[0]


Edit = Callable[[Call], Tensor]


def intercept(modules: list[nn.Module], edit: Edit) -> AbstractContextManager[Any]:
    """While active, these modules attend through `edit`. Interceptions nest."""
    get_interface = AttentionInterface.get_interface

    def get_intercepted(self: AttentionInterface, *args: Any) -> Callable[..., Any]:
        function = get_interface(self, *args)

        def attend(
            module: nn.Module,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attention_mask: Tensor | None = None,
            **options: Any,
        ) -> tuple[Tensor, None]:
            call = Call(function, module, query, key, value, attention_mask, options)
            return (edit(call) if module in modules else call.run()), None

        return attend

    return mock.patch.object(AttentionInterface, "get_interface", get_intercepted)
