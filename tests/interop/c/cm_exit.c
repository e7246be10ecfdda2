// Connects, and exits without a word. The server should see a disconnect all the same.
//
//   cm_exit ADDRESS PORT

#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(int argc, char **argv) {
	struct rdma_addrinfo *server;
	struct rdma_cm_id *id;
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}};
	if (argc != 3 || rdma_getaddrinfo(argv[1], argv[2], NULL, &server) ||
		rdma_create_ep(&id, server, NULL, &attr) || rdma_connect(id, NULL)) {
		perror("cm_exit");
		return 1;
	}
	return 0;
}
