"""The forward pre-hooks that we put on a user's modules."""

from torch import nn

from noisytorch._compat import pre_hooks


class OwnHook:
    """A forward pre-hook of ours, known by its class since a handle does not survive pickling."""

    def __call__(self, module: nn.Module, args: object) -> None:
        pass


def block_fused_path(module: nn.Module) -> None:
    """Keep a `TransformerEncoderLayer` around `module` from skipping it.

    That layer has a fused path that calls none of its children, unless one of them has a hook.
    """
    if not any(isinstance(hook, OwnHook) for hook in pre_hooks(module).values()):
        module.register_forward_pre_hook(OwnHook())


def release_hooks(module: nn.Module) -> None:
    """Remove our hooks from a module."""
    hooks = pre_hooks(module)
    for key in [key for key, hook in hooks.items() if isinstance(hook, OwnHook)]:
        del hooks[key]
