"""For each attention kernel: the variants that can be compiled, and how a problem becomes its launches."""
