/* An RC QP connected to itself, with everything that it needs. */

enum { GID = 1, DEPTH = 64, SIZE = 8192, PATIENCE_MS = 20000 };

struct pair {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	/* SIZE bytes to send from, then SIZE bytes to land in. */
	char *memory;
};

static struct pair open_pair(void)
{
	struct pair p = { .context = open_first_device() };
	MUST(p.pd = ibv_alloc_pd(p.context));
	MUST(p.channel = ibv_create_comp_channel(p.context));
	struct ibv_cq_init_attr_ex cq = {
		.cqe = 2 * DEPTH,
		.channel = p.channel,
		.cq_context = p.pd,
		.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
			    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
	};
	MUST(p.cq_ex = ibv_create_cq_ex(p.context, &cq));
	p.cq = ibv_cq_ex_to_cq(p.cq_ex);
	MUST(p.memory = calloc(2, SIZE));
	MUST(p.mr = ibv_reg_mr(p.pd, p.memory, 2 * SIZE, FULL_ACCESS));

	struct ibv_qp_init_attr_ex init = {
		.send_cq = p.cq,
		.recv_cq = p.cq,
		.cap = { DEPTH, DEPTH, 2, 2, 64 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = p.pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	MUST(p.qp = ibv_create_qp_ex(p.context, &init));
	struct ibv_qp_attr attr = default_attributes(GID);
	attr.dest_qp_num = p.qp->qp_num;
	MUST(!ibv_query_gid(p.context, PORT, GID, &attr.ah_attr.grh.dgid));
	bring_to(p.qp, IBV_QPS_RTS, attr);
	return p;
}

static void close_pair(struct pair *p)
{
	MUST(!p->qp || !ibv_destroy_qp(p->qp));
	MUST(!p->cq || !ibv_destroy_cq(p->cq));
	MUST(!ibv_destroy_comp_channel(p->channel));
	MUST(!ibv_dereg_mr(p->mr));
	MUST(!ibv_dealloc_pd(p->pd));
	MUST(!ibv_close_device(p->context));
	free(p->memory);
}

static uint64_t nanoseconds(struct timespec time)
{
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t now(clockid_t clock)
{
	struct timespec time;
	MUST(!clock_gettime(clock, &time));
	return nanoseconds(time);
}

static struct ibv_wc next_completion(struct pair *p)
{
	struct ibv_wc wc;
	int count;
	uint64_t start = now(CLOCK_MONOTONIC);
	while ((count = ibv_poll_cq(p->cq, 1, &wc)) == 0)
		MUST(now(CLOCK_MONOTONIC) - start < PATIENCE_MS * 1000000ull);
	MUST(count == 1);
	return wc;
}

static int post_write_to(struct pair *p, void *target, uint32_t rkey)
{
	struct ibv_sge sge = { (uintptr_t)p->memory, SIZE, p->mr->lkey };
	struct ibv_send_wr *bad, wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED
	};
	aim(&wr, (uintptr_t)target, rkey);
	return ibv_post_send(p->qp, &wr, &bad);
}

static int post_write(struct pair *p)
{
	return post_write_to(p, p->memory + SIZE, p->mr->rkey);
}

static void moves_data(struct pair *p)
{
	memset(p->memory, p->memory[0] + 1, SIZE);
	MUST(!post_write(p));
	MUST(next_completion(p).status == IBV_WC_SUCCESS);
	MUST(!memcmp(p->memory, p->memory + SIZE, SIZE));
}

static int readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static union ibv_gid own_gid(struct ibv_context *context)
{
	union ibv_gid gid;
	MUST(!ibv_query_gid(context, PORT, GID, &gid));
	return gid;
}
