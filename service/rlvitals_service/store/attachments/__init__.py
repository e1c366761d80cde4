"""Rollouts, which are attached to steps and take no part in pooling.

A *sample* is the responses of one upload: one sender's, of one step. It may arrive before or after
the step's statistics. Its row holds a *header* for each response, so that filtering and sorting
read no tokens.

    saving      stores an upload, after making room within the run's budget
    retention   the pure policy that says which steps give way
    reading     finds the samples that count, and their responses
"""
