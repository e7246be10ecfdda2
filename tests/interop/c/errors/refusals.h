/* Scenarios in which a call should be refused. */

SCENARIO(refused_memory)
{
	start(IBV_QPT_RC);
	MADE("remote_write_alone", ibv_reg_mr(pd, a.memory, SIZE, IBV_ACCESS_REMOTE_WRITE), ibv_dereg_mr);
	MADE("remote_atomic_alone", ibv_reg_mr(pd, a.memory, SIZE, IBV_ACCESS_REMOTE_ATOMIC), ibv_dereg_mr);
	MADE("unknown_flag", ibv_reg_mr(pd, a.memory, SIZE, 1 << 15), ibv_dereg_mr);
	MADE("wraps", ibv_reg_mr(pd, a.memory, SIZE_MAX, IBV_ACCESS_LOCAL_WRITE), ibv_dereg_mr);

	size_t page = getpagesize();
	char *pages = mmap(NULL, 2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(pages != MAP_FAILED && !munmap(pages + page, page));
	MADE("partly_unmapped", ibv_reg_mr(pd, pages, 2 * page, 0), ibv_dereg_mr);
	MADE("read_only_for_reading", ibv_reg_mr(pd, pages, page, IBV_ACCESS_REMOTE_READ), ibv_dereg_mr);
	MADE("read_only_for_writing", ibv_reg_mr(pd, pages, page, IBV_ACCESS_LOCAL_WRITE), ibv_dereg_mr);
	MUST(!munmap(pages, page));
}

SCENARIO(refused_creation)
{
	start(IBV_QPT_RC);
	MADE("cq_empty", ibv_create_cq(context, 0, NULL, NULL, 0), ibv_destroy_cq);
	MADE("cq_too_deep", ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0), ibv_destroy_cq);
	MADE("cq_bad_vector", ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), ibv_destroy_cq);

	struct ibv_qp_init_attr init;
#define QP_WITH(what, change) MADE(what, (init = qp_init(&a, IBV_QPT_RC), init.change, ibv_create_qp(pd, &init)), ibv_destroy_qp)
	QP_WITH("qp_too_many_sends", cap.max_send_wr = limits.max_qp_wr + 1);
	QP_WITH("qp_too_many_receives", cap.max_recv_wr = limits.max_qp_wr + 1);
	QP_WITH("qp_too_many_sges", cap.max_send_sge = limits.max_sge + 1);
	QP_WITH("qp_too_much_inline", cap.max_inline_data = 1 << 20);
	QP_WITH("qp_raw_packet", qp_type = IBV_QPT_RAW_PACKET);

	struct ibv_srq_init_attr deep = { .attr = { limits.max_srq_wr + 1, 1, 0 } };
	struct ibv_srq_init_attr wide = { .attr = { 1, limits.max_srq_sge + 1, 0 } };
	MADE("srq_too_deep", ibv_create_srq(pd, &deep), ibv_destroy_srq);
	MADE("srq_too_many_sges", ibv_create_srq(pd, &wide), ibv_destroy_srq);
	MADE("mw_bad_type", ibv_alloc_mw(pd, 3), ibv_dealloc_mw);

	struct ibv_ah_attr address;
#define AH_WITH(what, change) MADE(what, (address = defaults.ah_attr, address.change, ibv_create_ah(pd, &address)), ibv_destroy_ah)
	AH_WITH("ah_without_grh", is_global = 0);
	AH_WITH("ah_bad_port", port_num = 2);
	AH_WITH("ah_bad_gid_index", grh.sgid_index = 200);
	returned("query_bad_port", ibv_query_port(context, 2, &(struct ibv_port_attr){ 0 }));
}

SCENARIO(refused_destruction)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, channel, 0);
	MUST(channel && cq);
	returned("channel_with_cq", ibv_destroy_comp_channel(channel));
	MUST(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));

	MUST(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } }));
	start(IBV_QPT_UD);
	returned("pd_with_qp", ibv_dealloc_pd(pd));
	returned("cq_with_qp", ibv_destroy_cq(a.sends));
	returned("srq_with_qp", ibv_destroy_srq(srq));

	union ibv_gid group;
	MUST(inet_pton(AF_INET6, "::ffff:239.47.91.1", group.raw) == 1);
	returned("detach_unattached", ibv_detach_mcast(a.qp, &group, 0));
	MUST(!(errno = ibv_attach_mcast(a.qp, &group, 0)));
	returned("qp_in_group", ibv_destroy_qp(a.qp));
	MUST(!(errno = ibv_detach_mcast(a.qp, &group, 0)));
}

static void restart_a(enum ibv_qp_state state)
{
	MUST(!move_to(&a, IBV_QPS_RESET));
	bring_to(a.qp, state, a_attr);
}

/* Tries to move QP a from `from` to `state` with one attribute changed, and those in `toggled` added or left out. */
#define MODIFY(what, state, toggled, change)                                                       \
	do {                                                                                       \
		restart_a(from);                                                                   \
		struct ibv_qp_attr attr = a_attr;                                                  \
		attr.qp_state = IBV_QPS_##state;                                                   \
		attr.change;                                                                       \
		int mask = required_attributes(IBV_QPT_RC, attr.qp_state) ^ (toggled);             \
		int error = ibv_modify_qp(a.qp, &attr, mask);                                      \
		SAY(what, "%s, in %s", error ? strerrorname_np(error) : "ok", state_name(&a));     \
	} while (0)

SCENARIO(refused_transitions)
{
	enum ibv_qp_state from = IBV_QPS_RESET;
	start_in(IBV_QPT_RC, from, IBV_QPS_RTS);
	MODIFY("skips_init", RTR, 0, port_num = PORT);
	MODIFY("lacks_access_flags", INIT, IBV_QP_ACCESS_FLAGS, port_num = PORT);
	MODIFY("qkey_on_rc", INIT, IBV_QP_QKEY, port_num = PORT);
	MODIFY("bad_port", INIT, 0, port_num = 2);
	MODIFY("bad_pkey_index", INIT, 0, pkey_index = 1000);
	from = IBV_QPS_INIT;
	MODIFY("skips_rtr", RTS, 0, port_num = PORT);
	MODIFY("lacks_rnr_timer", RTR, IBV_QP_MIN_RNR_TIMER, port_num = PORT);
	MODIFY("without_grh", RTR, 0, ah_attr.is_global = 0);
	MODIFY("bad_gid_index", RTR, 0, ah_attr.grh.sgid_index = 200);
	MODIFY("bad_mtu", RTR, 0, path_mtu = IBV_MTU_4096 + 1);
	MODIFY("too_many_responder_slots", RTR, 0, max_dest_rd_atomic = limits.max_qp_rd_atom + 1);
	from = IBV_QPS_RTR;
	MODIFY("lacks_timeout", RTS, IBV_QP_TIMEOUT, port_num = PORT);
	MODIFY("bad_timeout", RTS, 0, timeout = 32);
	MODIFY("too_many_requester_slots", RTS, 0, max_rd_atomic = limits.max_qp_init_rd_atom + 1);
	MODIFY("to_sqe", SQE, 0, port_num = PORT);
}

static void say_posted(const char *what, int error, const void *bad_wr, const void *last)
{
	const char *where = bad_wr == last ? "at the last" : bad_wr ? "at another" : "without bad_wr";
	if (error)
		SAY(what, "%s%s %s", error < 0 ? "-" : "", strerrorname_np(abs(error)), where);
	else
		SAY(what, "%s", "ok");
}

/* Posts `good` valid requests and then `last` in one list, and says which of them `bad_wr` names. */
static void post_list(const char *what, uint32_t good, const struct ibv_send_wr *last)
{
	struct ibv_sge sge = *last->sg_list;
	struct ibv_send_wr list[good + 1], *bad = NULL;
	list[good] = *last;
	list[good].sg_list = last->num_sge == 1 ? &sge : last->sg_list;
	for (uint32_t i = 0; i < good; i++) {
		list[i] = *request(IBV_WR_SEND, 0);
		list[i].next = &list[i + 1];
	}
	int error = ibv_post_send(a.qp, list, &bad);
	say_posted(what, error, bad, &list[good]);
	restart_a(IBV_QPS_RTS);
}

SCENARIO(refused_sends)
{
	start_in(IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_RESET);
	const char *const early[] = { "in_reset", "in_init", "in_rtr" };
	for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		restart_a(state);
		post_list(early[state], 0, request(IBV_WR_SEND, 8));
	}
	/* b answers nothing, so the queue stays full. */
	post_list("queue_full", a.cap.max_send_wr, request(IBV_WR_SEND, 8));

	struct ibv_sge sges[a.cap.max_send_sge + 1];
	struct ibv_send_wr *wr = request(IBV_WR_SEND, 8);
	for (size_t i = 0; i < LENGTH(sges); i++)
		sges[i] = *wr->sg_list;
	wr->sg_list = sges;
	wr->num_sge = LENGTH(sges);
	post_list("too_many_sges", 1, wr);

	wr = request(IBV_WR_SEND, a.cap.max_inline_data + 1);
	wr->send_flags |= IBV_SEND_INLINE;
	post_list("too_much_inline", 1, wr);
	post_list("unknown_opcode", 1, request(IBV_WR_TSO, 8));
}

SCENARIO(refused_on_uc)
{
	start(IBV_QPT_UC);
	post_list("read", 1, request(IBV_WR_RDMA_READ, 8));
	post_list("atomic", 1, request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8));
}

SCENARIO(refused_on_ud)
{
	start(IBV_QPT_UD);
	post_list("write", 1, request(IBV_WR_RDMA_WRITE, 8));
}

/* As post_list(), for receives that have one SGE each but for the last. */
static void receive_list(const char *what, struct end *end, uint32_t good, int last_sges)
{
	struct ibv_sge sges[last_sges];
	struct ibv_recv_wr list[good + 1], *bad = NULL;
	for (int i = 0; i < last_sges; i++)
		sges[i] = (struct ibv_sge){ (uintptr_t)end->memory, 8, end->mr->lkey };
	for (uint32_t i = 0; i < good; i++)
		list[i] = (struct ibv_recv_wr){ .next = &list[i + 1], .sg_list = sges, .num_sge = 1 };
	list[good] = (struct ibv_recv_wr){ .sg_list = sges, .num_sge = last_sges };
	int error = end == &b ? ibv_post_srq_recv(srq, list, &bad) : ibv_post_recv(end->qp, list, &bad);
	say_posted(what, error, bad, &list[good]);
}

SCENARIO(refused_receives)
{
	struct ibv_srq_init_attr init = { .attr = { DEPTH, 1, 0 } };
	MUST(srq = ibv_create_srq(pd, &init));
	start_in(IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_RTS);
	receive_list("in_reset", &a, 0, 1);
	bring_to(a.qp, IBV_QPS_INIT, a_attr);
	receive_list("too_many_sges", &a, 1, a.cap.max_recv_sge + 1);
	receive_list("queue_full", &a, a.cap.max_recv_wr - 1, 1);
	receive_list("srq_too_many_sges", &b, 1, init.attr.max_sge + 1);
	receive_list("srq_full", &b, init.attr.max_wr - 1, 1);

	struct ibv_recv_wr wr = { 0 }, *bad;
	returned("on_qp_with_srq", ibv_post_recv(b.qp, &wr, &bad));
	struct ibv_srq_attr attr = { .srq_limit = init.attr.max_wr + 1 };
	returned("srq_limit_too_high", ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
}
