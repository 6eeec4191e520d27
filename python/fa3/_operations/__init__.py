"""The operations around attention. Each has its checks, its launches and its CPU twin."""
