/* Scenarios about QP states, flushing, CQs and SRQs. */

SCENARIO(flush_order)
{
	start_in(IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_INIT);
	for (int i = 0; i < 3; i++) {
		struct ibv_send_wr *wr = request(IBV_WR_SEND, 8);
		wr->send_flags = i == 1 ? 0 : IBV_SEND_SIGNALED;
		post(wr);
		receive_with(&a, 8, a.mr->lkey);
	}
	MUST(!move_to(&a, IBV_QPS_ERR));
	completions("sends", a.sends, 3);
	completions("receives", a.receives, 3);
	post(request(IBV_WR_SEND, 8));
	completions("late_send", a.sends, 1);
	receive_with(&a, 8, a.mr->lkey);
	completions("late_receive", a.receives, 1);
	events("events");
}

SCENARIO(reset_discards)
{
	start_in(IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_INIT);
	receive(8);
	post(request(IBV_WR_SEND, 8));
	settle();
	MUST(!move_to(&a, IBV_QPS_RESET) && !move_to(&b, IBV_QPS_RESET));
	bring_to(a.qp, IBV_QPS_RTS, a_attr);
	bring_to(b.qp, IBV_QPS_RTS, b_attr);
	receive(SIZE);
	post(request(IBV_WR_SEND, 16));
	outcome(1, 1);
}

SCENARIO(first_packet_in_rtr)
{
	start_in(IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTR);
	post(request(IBV_WR_RDMA_WRITE, 8));
	post(request(IBV_WR_RDMA_WRITE, 8));
	outcome(2, 0);
}

SCENARIO(drain)
{
	start(IBV_QPT_RC);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	returned("enter", ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	events("drained");
	post(request(IBV_WR_RDMA_WRITE, 8));
	completions("held", a.sends, 0);
	returned("leave", move_to(&a, IBV_QPS_RTS));
	outcome(1, 0);
}

/* Completion queues. */

SCENARIO(cq_overrun)
{
	MUST(b.receives = ibv_create_cq(context, 1, NULL, NULL, 0));
	start(IBV_QPT_UC);
	for (int i = 0; i <= b.receives->cqe; i++) {
		receive(SIZE);
		post(request(IBV_WR_SEND, 8));
	}
	MUST(poll(&(struct pollfd){ context->async_fd, POLLIN, 0 }, 1, 2000) >= 0);
	events("events");
	SAY("states", "a %s, b %s", state_name(&a), state_name(&b));
}

static void notified(const char *what, struct ibv_comp_channel *channel, int expected)
{
	struct ibv_cq *cq;
	void *cq_context;
	int ready = poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, expected ? 2000 : 20);
	if (ready) {
		MUST(!ibv_get_cq_event(channel, &cq, &cq_context));
		ibv_ack_cq_events(cq, 1);
	}
	SAY(what, "%s", ready ? "notified" : "silent");
}

SCENARIO(cq_solicited_only)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	MUST(channel && (b.receives = ibv_create_cq(context, 16, NULL, channel, 0)));
	start(IBV_QPT_RC);
	for (int i = 0; i < 4; i++)
		receive(SIZE);
	MUST(!ibv_req_notify_cq(b.receives, 1));
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 8);
	post(wr);
	notified("plain", channel, 0);
	wr->send_flags |= IBV_SEND_SOLICITED;
	post(wr);
	notified("solicited", channel, 1);
	post(wr);
	notified("not_rearmed", channel, 0);
	completions("sends", a.sends, 3);
	returned("shrink_below_contents", ibv_resize_cq(b.receives, 1));
	MUST(!ibv_req_notify_cq(b.receives, 1) && !move_to(&b, IBV_QPS_ERR));
	notified("error", channel, 1);
	completions("receives", b.receives, 4);
}

/* Shared receive queues. */

static void start_with_srq(void)
{
	MUST(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } }));
	start(IBV_QPT_RC);
}

SCENARIO(srq_limit)
{
	start_with_srq();
	for (int i = 0; i < 4; i++)
		receive(SIZE);
	struct ibv_srq_attr attr = { .srq_limit = 3 };
	MUST(!ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
	const char *const left[] = { "three_left", "two_left", "one_left" };
	for (size_t i = 0; i < LENGTH(left); i++) {
		post(request(IBV_WR_SEND, 8));
		await_success(b.receives);
		events(left[i]);
	}
	MUST(!ibv_query_srq(srq, &attr));
	SAY("afterwards", "limit %u", attr.srq_limit);
}

SCENARIO(srq_last_wqe)
{
	start_with_srq();
	receive(SIZE);
	MUST(!move_to(&b, IBV_QPS_ERR));
	outcome(0, 0);
}

SCENARIO(srq_empty)
{
	a_attr.rnr_retry = 0;
	start_with_srq();
	post(request(IBV_WR_SEND, 8));
	outcome(1, 0);
}

SCENARIO(srq_receive_too_small)
{
	start_with_srq();
	receive(63);
	receive(SIZE);
	post(request(IBV_WR_SEND, 64));
	outcome(1, 1);
}
