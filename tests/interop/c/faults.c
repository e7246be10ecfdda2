/* Prints what fault rules do above the wire. `faults N` awaits N events; `faults 0` does work. */
#include "common.h"

static void work(struct ibv_context *context)
{
	static char buffer[8];
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);
	MUST(pd && cq);
	for (int i = 0; i < 3; i++)
		printf("reg: %s\n", ibv_reg_mr(pd, buffer, sizeof(buffer), FULL_ACCESS) ? "ok" : strerror(errno));

	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap.max_send_wr = 4,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp);
	struct ibv_qp_attr attr = default_attributes(0);
	attr.dest_qp_num = qp->qp_num;
	MUST(!ibv_query_gid(context, PORT, 0, &attr.ah_attr.grh.dgid));
	bring_to(qp, IBV_QPS_RTS, attr);

	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE }, *bad;
	for (int i = 0; i < 3; i++)
		MUST(!ibv_post_send(qp, &wr, &bad));
	for (int i = 0; i < 3; i++) {
		struct ibv_wc wc;
		while (!ibv_poll_cq(cq, 1, &wc))
			continue;
		printf("write: %d\n", wc.status);
	}
	MUST(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	printf("qp: %s\n", attr.qp_state == IBV_QPS_ERR ? "ERR" : "working");
}

static void await_events(struct ibv_context *context, int count)
{
	while (count--) {
		struct ibv_async_event event;
		MUST(!ibv_get_async_event(context, &event));
		MUST(event.event_type == IBV_EVENT_DEVICE_FATAL || event.element.port_num == PORT);
		printf("event: %s\n", ibv_event_type_str(event.event_type));
		ibv_ack_async_event(&event);
	}
	struct ibv_port_attr port;
	MUST(!ibv_query_port(context, PORT, &port));
	char state[32];
	FILE *file = fopen("/sys/class/infiniband/softib0/ports/1/state", "r");
	MUST(file && fgets(state, sizeof(state), file));
	printf("port: %d, %s", port.state, state);
	printf("pd: %s\n", ibv_alloc_pd(context) ? "ok" : strerror(errno));
}

int main(int argc, char **argv)
{
	(void)is_atomic, (void)aim;
	MUST(argc == 2);
	struct ibv_context *context = open_first_device();
	if (atoi(argv[1]))
		await_events(context, atoi(argv[1]));
	else
		work(context);
	return ibv_close_device(context);
}
