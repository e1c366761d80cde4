"""The machinery under the public functions.

Data flows one way:

1. `layouts` and `grid` bring any tensor layout to a grid, in which no row mixes sequences.
2. A `Kernel` computes *planes* from it: named tensors that hold one number per token.
3. `reduction` reduces each row of each plane on the device, into memory that `memory` lays out.
4. `rlvitals.devices` copies those few numbers to the host, when they are logged or read.
5. `measurements` joins the micro-batches of one kind into one table, and `rows` and `breakdown`
   pool that, in float64, into totals, slices and histograms.

`shards` joins the rows of step 3 across ranks, where sequences are cut between them.
`metrics` holds the kernels themselves, and is where a built-in metric is added.
"""
