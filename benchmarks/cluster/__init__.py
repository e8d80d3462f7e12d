"""Jobs on several hosts, which are network namespaces of this machine, with a real etcd and a real S3 server."""
