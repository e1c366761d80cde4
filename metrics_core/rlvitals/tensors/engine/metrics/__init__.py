"""How each built-in metric is computed, with a module for each family.

To add a metric, edit its family's module and describe it in `rlvitals.catalog`. In the module,
compute a plane, list it in the `Kernel`'s `values` or `flags`, and name the metric in the kernel's
`metrics` function. A metric that follows from existing planes needs only the last of these.
"""
