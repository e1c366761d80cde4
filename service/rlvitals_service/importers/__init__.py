"""Reading past runs from files, and sending them to a sidecar.

`formats` picks a file's reader, and gives plain pushes. Most readers yield rows, which `rows` turns
into pushes under the names that `rlvitals.dialects` lists. `contents` checks the pushes and groups
them by run, `comparing` leaves out what the sidecar already has, and `upload` sends the rest.
"""
