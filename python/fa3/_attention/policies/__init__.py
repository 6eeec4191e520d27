"""The options of attention. Each policy has its checks, compile-time switches, kernel parameters and CPU meaning."""
