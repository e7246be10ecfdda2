/* Scenarios about memory windows. Each window lets QP a write 2 KiB in the middle of b's memory. */

enum { WINDOW_OFFSET = 4096, WINDOW_SIZE = 2048 };

static void bind_window(struct ibv_mr *mr, size_t size)
{
	struct ibv_mw_bind_info info = { mr, (uintptr_t)b.memory + WINDOW_OFFSET, size, IBV_ACCESS_REMOTE_WRITE };
	if (window->type == IBV_MW_TYPE_1) {
		struct ibv_mw_bind bind = { ++b.sends_posted, IBV_SEND_SIGNALED, info };
		MUST(!(errno = ibv_bind_mw(b.qp, window, &bind)));
		return;
	}
	struct ibv_send_wr wr = { .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED };
	wr.bind_mw.mw = window;
	wr.bind_mw.rkey = ibv_inc_rkey(window->rkey);
	wr.bind_mw.bind_info = info;
	post_on(&b, &wr);
	window->rkey = wr.bind_mw.rkey;
}

static void start_unbound(enum ibv_mw_type type)
{
	start(IBV_QPT_RC);
	MUST(window = ibv_alloc_mw(pd, type));
}

static void start_bound(enum ibv_mw_type type)
{
	start_unbound(type);
	bind_window(b.mr, WINDOW_SIZE);
	await_success(b.sends);
}

static void write_window(size_t offset, uint32_t rkey)
{
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, WINDOW_SIZE);
	aim(wr, (uintptr_t)b.memory + WINDOW_OFFSET + offset, rkey);
	post(wr);
}

static void invalidate(uint32_t rkey)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED };
	wr.invalidate_rkey = rkey;
	post_on(&b, &wr);
}

static void send_invalidate(uint32_t rkey)
{
	receive(SIZE);
	struct ibv_send_wr *wr = request(IBV_WR_SEND_WITH_INV, 8);
	wr->invalidate_rkey = rkey;
	post(wr);
}

static void local_outcome(void)
{
	completions("completion", b.sends, 1);
	SAY("state", "%s", state_name(&b));
	events("events");
}

SCENARIO(mw_bounds)
{
	start_bound(IBV_MW_TYPE_1);
	write_window(0, window->rkey);
	write_window(1, window->rkey);
	outcome(2, 0);
}

SCENARIO(mw_rights)
{
	start_bound(IBV_MW_TYPE_2);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_READ, 8);
	aim(wr, (uintptr_t)b.memory + WINDOW_OFFSET, window->rkey);
	post(wr);
	outcome(1, 0);
}

SCENARIO(mw_rebound)
{
	start_bound(IBV_MW_TYPE_1);
	uint32_t old = window->rkey;
	bind_window(b.mr, WINDOW_SIZE);
	await_success(b.sends);
	write_window(0, window->rkey);
	write_window(0, old);
	outcome(2, 0);
}

SCENARIO(mw_unbound)
{
	start_bound(IBV_MW_TYPE_1);
	bind_window(b.mr, 0);
	await_success(b.sends);
	write_window(0, window->rkey);
	outcome(1, 0);
}

SCENARIO(mw_holds_its_region)
{
	start_unbound(IBV_MW_TYPE_2);
	extra_mr = register_memory(pd, &b, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	bind_window(extra_mr, WINDOW_SIZE);
	await_success(b.sends);
	int error = ibv_dereg_mr(extra_mr);
	returned("deregister", error);
	if (!error)
		extra_mr = NULL;
}

SCENARIO(mw_bind_without_right)
{
	start_unbound(IBV_MW_TYPE_2);
	extra_mr = register_memory(pd, &b, FULL_ACCESS);
	bind_window(extra_mr, WINDOW_SIZE);
	local_outcome();
}

SCENARIO(mw_bind_past_end)
{
	start_unbound(IBV_MW_TYPE_1);
	bind_window(b.mr, SIZE);
	local_outcome();
}

SCENARIO(mw_bind_twice)
{
	start_bound(IBV_MW_TYPE_2);
	bind_window(b.mr, WINDOW_SIZE);
	local_outcome();
}

SCENARIO(mw_through_another_qp)
{
	start_bound(IBV_MW_TYPE_2);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 8);
	aim(wr, (uintptr_t)b.memory + WINDOW_OFFSET, window->rkey);
	post_on(&b, wr);
	completions("completion", b.sends, 1);
	events("events");
}

SCENARIO(mw_local_invalidate)
{
	start_bound(IBV_MW_TYPE_2);
	invalidate(window->rkey);
	await_success(b.sends);
	write_window(0, window->rkey);
	outcome(1, 0);
}

SCENARIO(mw_invalidate_type_1)
{
	start_bound(IBV_MW_TYPE_1);
	invalidate(window->rkey);
	local_outcome();
}

SCENARIO(mw_remote_invalidate)
{
	start_bound(IBV_MW_TYPE_2);
	write_window(0, window->rkey);
	send_invalidate(window->rkey);
	write_window(0, window->rkey);
	outcome(3, 1);
}

SCENARIO(mw_remote_invalidate_bad_key)
{
	start_bound(IBV_MW_TYPE_2);
	send_invalidate(window->rkey ^ 1);
	outcome(1, 1);
}
