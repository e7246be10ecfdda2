/* What only --strict objects to, and look-alikes that it must let pass. */

SCENARIO(buffer_changed)
{
	start(IBV_QPT_RC);
	post(request(IBV_WR_RDMA_WRITE, 5000));
	a.memory[4999]++;
	expect(a.sends, IBV_WC_SUCCESS);
}

SCENARIO(unsignaled_buffer_changed)
{
	start(IBV_QPT_RC);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 100);
	wr->send_flags = 0;
	post(wr);
	usleep(20000);
	a.memory[0]++;
	send_and_expect(request(IBV_WR_RDMA_WRITE, 0), IBV_WC_SUCCESS);
}

SCENARIO(buffer_reused_in_time)
{
	start(IBV_QPT_RC);
	for (int i = 0; i < 100; i++) {
		struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 8);
		wr->send_flags |= i % 2 ? IBV_SEND_INLINE : 0;
		post(wr);
		a.memory[i % 2 ? 0 : 8]++;
		expect(a.sends, IBV_WC_SUCCESS);
		a.memory[0]++;
	}
}

/* Run with the first ACK lost. The reply proves that the request has arrived. */
SCENARIO(buffer_reused_after_the_reply)
{
	start(IBV_QPT_RC);
	receive(100);
	receive_with(&a, 0, a.mr->lkey);
	post(request(IBV_WR_SEND, 100));
	expect(b.receives, IBV_WC_SUCCESS);
	post_on(&b, request(IBV_WR_SEND, 0));
	expect(a.receives, IBV_WC_SUCCESS);
	a.memory[0]++;
	expect(a.sends, IBV_WC_SUCCESS);
}

SCENARIO(deregistered_under_a_receive)
{
	start(IBV_QPT_RC);
	struct ibv_mr *mr = register_memory(pd, &b, FULL_ACCESS);
	FACT("key", "0x%08x", mr->lkey);
	receive_with(&b, 100, mr->lkey);
	MUST(!ibv_dereg_mr(mr));
}

SCENARIO(deregistered_under_a_send)
{
	start(IBV_QPT_RC);
	struct ibv_mr *mr = register_memory(pd, &a, 0);
	FACT("key", "0x%08x", mr->lkey);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 100);
	wr->sg_list->lkey = mr->lkey;
	post(wr);
	/* Any later request might be a reply, which would free the region. So this sends none. */
	while (__atomic_load_n(&b.memory[99], __ATOMIC_ACQUIRE) != 'a')
		usleep(100);
	MUST(!ibv_dereg_mr(mr));
}

SCENARIO(nothing_signaled)
{
	start(IBV_QPT_RC);
	struct ibv_send_wr *wr = request(IBV_WR_RDMA_WRITE, 1);
	wr->send_flags = 0;
	for (int i = 0; i < DEPTH; i++)
		post(wr);
	refuse_post(wr);
}

SCENARIO(leak)
{
	start(IBV_QPT_RC);
	exit(0);
}

SCENARIO(leak_in_a_closed_context)
{
	start(IBV_QPT_RC);
	receive(100);
	MUST(!ibv_close_device(context));
	exit(0);
}

SCENARIO(fails_by_itself)
{
	buffer_changed();
	print_facts();
	exit(3);
}
