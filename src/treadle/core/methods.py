"""The base class of `Tensor`. The stub beside this file lists the methods that get attached."""

Methods = object
