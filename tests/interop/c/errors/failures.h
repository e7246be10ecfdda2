/* Scenarios in which a work request fails. */

/* Posts a request that should fail between two that are valid, with a receive waiting at b. */
static void between_writes(const struct ibv_send_wr *doomed, int receives_flushed)
{
	struct ibv_sge sge = *doomed->sg_list;
	struct ibv_send_wr wr = *doomed;
	wr.sg_list = &sge;
	receive(SIZE);
	post(request(IBV_WR_RDMA_WRITE, 1));
	completions("before", a.sends, 1);
	post(&wr);
	post(request(IBV_WR_RDMA_WRITE, 0));
	outcome(2, receives_flushed);
}

/* RC: the requester's own mistakes. */

static void with_local_key(enum ibv_wr_opcode opcode, uint32_t lkey)
{
	struct ibv_send_wr *wr = request(opcode, 64);
	wr->sg_list->lkey = lkey;
	between_writes(wr, 0);
}

SCENARIO(rc_bad_lkey)
{
	start(IBV_QPT_RC);
	with_local_key(IBV_WR_SEND, a.mr->lkey ^ 1);
}

SCENARIO(rc_foreign_lkey)
{
	start(IBV_QPT_RC);
	extra_mr = register_memory(other_pd, &a, FULL_ACCESS);
	with_local_key(IBV_WR_SEND, extra_mr->lkey);
}

SCENARIO(rc_read_into_read_only)
{
	start(IBV_QPT_RC);
	extra_mr = register_memory(pd, &a, 0);
	with_local_key(IBV_WR_RDMA_READ, extra_mr->lkey);
}

SCENARIO(rc_sge_past_end)
{
	start(IBV_QPT_RC);
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 64);
	wr->sg_list->addr += SIZE - 63;
	between_writes(wr, 0);
}

SCENARIO(rc_unsignaled_failure)
{
	start(IBV_QPT_RC);
	for (int i = 0; i < 3; i++) {
		struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 8);
		wr->send_flags = 0;
		wr->sg_list->lkey ^= i == 1;
		post(wr);
		settle();
	}
	outcome(2, 0);
}

/* RC: requests that the responder refuses. */

static void with_target(enum ibv_wr_opcode opcode, size_t offset, uint32_t rkey)
{
	struct ibv_send_wr *wr = request(opcode, is_atomic(opcode) ? 8 : 2048);
	aim(wr, (uintptr_t)b.memory + offset, rkey);
	between_writes(wr, 1);
}

static void without_right(enum ibv_wr_opcode opcode, int right)
{
	start(IBV_QPT_RC);
	extra_mr = register_memory(pd, &b, FULL_ACCESS & ~right);
	with_target(opcode, 0, extra_mr->rkey);
}

SCENARIO(rc_write_without_right)
{
	without_right(IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
}

SCENARIO(rc_read_without_right)
{
	without_right(IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ);
}

SCENARIO(rc_atomic_without_right)
{
	without_right(IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC);
}

SCENARIO(rc_qp_without_right)
{
	b_attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	start(IBV_QPT_RC);
	with_target(IBV_WR_RDMA_READ, 0, b.mr->rkey);
}

SCENARIO(rc_bad_rkey)
{
	start(IBV_QPT_RC);
	with_target(IBV_WR_RDMA_WRITE, 0, b.mr->rkey ^ 1);
}

SCENARIO(rc_foreign_rkey)
{
	start(IBV_QPT_RC);
	extra_mr = register_memory(other_pd, &b, FULL_ACCESS);
	with_target(IBV_WR_RDMA_WRITE, 0, extra_mr->rkey);
}

SCENARIO(rc_stale_rkey)
{
	start(IBV_QPT_RC);
	struct ibv_mr *mr = register_memory(pd, &b, FULL_ACCESS);
	uint32_t rkey = mr->rkey;
	MUST(!ibv_dereg_mr(mr));
	with_target(IBV_WR_RDMA_READ, 0, rkey);
}

SCENARIO(rc_write_past_end)
{
	start(IBV_QPT_RC);
	with_target(IBV_WR_RDMA_WRITE, SIZE - 2047, b.mr->rkey);
}

SCENARIO(rc_misaligned_atomic)
{
	start(IBV_QPT_RC);
	with_target(IBV_WR_ATOMIC_FETCH_AND_ADD, 4, b.mr->rkey);
}

SCENARIO(rc_empty_write_needs_no_key)
{
	start(IBV_QPT_RC);
	receive(0);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE_WITH_IMM, 0);
	aim(wr, 0, 0);
	wr->imm_data = htonl(0x01020304);
	post(wr);
	outcome(1, 1);
}

SCENARIO(rc_mtu_mismatch)
{
	a_attr.path_mtu = IBV_MTU_2048;
	start(IBV_QPT_RC);
	between_writes(request(IBV_WR_SEND, 1500), 1);
}

/* Receives that cannot take their message, on any service. */

static void receive_too_small(enum ibv_qp_type type)
{
	start(type);
	receive(63);
	receive(SIZE);
	post(request(IBV_WR_SEND, 64));
	outcome(1, 1);
}

ON_SERVICE(rc, RC, receive_too_small)
ON_SERVICE(uc, UC, receive_too_small)
ON_SERVICE(ud, UD, receive_too_small)

static void receive_bad_lkey(enum ibv_qp_type type)
{
	start(type);
	receive_with(&b, SIZE, b.mr->lkey ^ 1);
	receive(SIZE);
	post(request(IBV_WR_SEND, 64));
	outcome(1, 1);
}

ON_SERVICE(rc, RC, receive_bad_lkey)
ON_SERVICE(uc, UC, receive_bad_lkey)
ON_SERVICE(ud, UD, receive_bad_lkey)

/* RC: a peer that is not ready, or not there. */

SCENARIO(rc_rnr_exceeded)
{
	a_attr.rnr_retry = 1;
	start(IBV_QPT_RC);
	post(request(IBV_WR_SEND, 8));
	post(request(IBV_WR_SEND, 8));
	outcome(2, 0);
}

SCENARIO(rc_rnr_then_ready)
{
	start(IBV_QPT_RC);
	post(request(IBV_WR_SEND, 8));
	completions("before", a.sends, 0);
	receive(SIZE);
	outcome(1, 1);
}

static void without_peer(int retry_cnt)
{
	a_attr.timeout = 10;
	a_attr.retry_cnt = retry_cnt;
	start_in(IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_INIT);
	post(request(IBV_WR_SEND, 8));
	post(request(IBV_WR_SEND, 8));
	outcome(2, 0);
}

SCENARIO(rc_retry_exceeded)
{
	without_peer(2);
}

SCENARIO(rc_retry_seven)
{
	without_peer(7);
}

/* UC and UD: the responder drops in silence, and a local error stops only the send queue. */

static void then_a_good_send(void)
{
	completions("first", a.sends, 1);
	receive(SIZE);
	post(request(IBV_WR_SEND, 16));
	outcome(1, 1);
}

static void no_receive(enum ibv_qp_type type)
{
	start(type);
	post(request(IBV_WR_SEND, 64));
	then_a_good_send();
}

ON_SERVICE(uc, UC, no_receive)
ON_SERVICE(ud, UD, no_receive)

SCENARIO(uc_bad_rkey)
{
	start(IBV_QPT_UC);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 2048);
	wr->wr.rdma.rkey ^= 1;
	post(wr);
	then_a_good_send();
}

SCENARIO(ud_bad_qkey)
{
	start(IBV_QPT_UD);
	receive(SIZE);
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 64);
	wr->wr.ud.remote_qkey ^= 1;
	post(wr);
	then_a_good_send();
}

SCENARIO(ud_own_qkey)
{
	start(IBV_QPT_UD);
	receive(SIZE);
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 64);
	/* The high bit stands for the QP's own Q_Key. */
	wr->wr.ud.remote_qkey = 0x80000000;
	post(wr);
	outcome(1, 1);
}

SCENARIO(ud_over_mtu)
{
	start(IBV_QPT_UD);
	receive(SIZE);
	post(request(IBV_WR_SEND, 4097));
	outcome(1, 0);
}

static void send_queue_error(enum ibv_qp_type type)
{
	start(type);
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 64);
	wr->sg_list->lkey ^= 1;
	post(wr);
	post(request(IBV_WR_SEND, 8));
	completions("sends", a.sends, 2);
	SAY("state", "%s", state_name(&a));
	returned("recover", move_to(&a, IBV_QPS_RTS));
	post(request(IBV_WR_SEND, 8));
	completions("after", a.sends, 1);
}

ON_SERVICE(uc, UC, send_queue_error)
ON_SERVICE(ud, UD, send_queue_error)
