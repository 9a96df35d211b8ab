from typing import Protocol

from torch import nn

from hw_plugin.config.subclassing import extend


class Marker(Protocol): ...


class Original(Marker, nn.Module):
    def forward(self, x):
        return [x]


class First(nn.Module):
    def forward(self, x):
        return [*super().forward(x), "first"]


class Second(nn.Module):
    def forward(self, x):
        return [*super().forward(x), "second"]


def test_mixins_go_ahead_of_one_instances_class_each_once():
    changed, untouched = Original(), Original()
    for mixin in (First, Second, First):
        assert extend(changed, mixin) is changed
    assert (changed.forward(0), untouched.forward(0)) == ([0, "first", "second"], [0])
    assert isinstance(changed, Original)
    assert str(type(changed)) == str(Original)
