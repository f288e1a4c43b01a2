"""What training frameworks ask of a loader. Each framework is imported only once it has called one."""
