"""Windows: a Job Object per child, named shared memory, and no signals between processes."""
