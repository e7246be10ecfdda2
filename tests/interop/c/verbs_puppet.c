/*
 * One end of an RC connection on libibverbs, which does what its input says: verbs_puppet GID_INDEX
 * ../src/puppet.rs describes the commands.
 */
#include "common.h"

enum { MEMORY_SIZE = 2 << 20, DEPTH = 512 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static uint8_t *memory;
static int gid_index;

/* The command being run: its words and, where they are numbers, their values. */
static char *word[10];
static uint64_t number[LENGTH(word)];

static void create(void)
{
	if (qp)
		MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
	MUST(cq = ibv_create_cq(context, 2 * DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { DEPTH, DEPTH, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	MUST(qp = ibv_create_qp(pd, &init));
	printf("%u %" PRIuPTR " %u", qp->qp_num, (uintptr_t)memory, mr->rkey);
}

static void connect_to_peer(void)
{
	struct ibv_qp_attr attr = default_attributes(gid_index);
	MUST(inet_pton(AF_INET6, word[1], attr.ah_attr.grh.dgid.raw) == 1);
	attr.dest_qp_num = number[2];
	attr.sq_psn = attr.rq_psn = number[3];
	attr.path_mtu = IBV_MTU_256 + __builtin_ctz(number[4] / 256);
	attr.timeout = number[5];
	attr.retry_cnt = number[6];
	attr.rnr_retry = number[7];
	bring_to(qp, IBV_QPS_RTS, attr);
}

static void fill(void)
{
	uint32_t state = number[1];
	for (size_t i = 0; i < MEMORY_SIZE; i += 4) {
		state = state * 1664525 + 1013904223;
		memcpy(memory + i, &state, 4);
	}
}

static void hash(void)
{
	uint64_t sum = 0;
	for (size_t i = 0; i < number[2]; i++)
		sum = (sum ^ memory[number[1] + i]) * 0x100000001b3;
	printf("%" PRIu64, sum);
}

static void receive(void)
{
	struct ibv_sge sge = { (uintptr_t)memory + number[2], number[3], mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = number[1], .sg_list = &sge, .num_sge = sge.length > 0 }, *bad;
	MUST(!(errno = ibv_post_recv(qp, &wr, &bad)));
}

static void post(void)
{
	struct ibv_sge sge = { (uintptr_t)memory + number[2], number[3], mr->lkey };
	struct ibv_send_wr wr = { .wr_id = number[1], .sg_list = &sge, .num_sge = sge.length > 0 }, *bad;
	wr.opcode = number[4];
	wr.send_flags = IBV_SEND_SIGNALED;
	aim(&wr, number[5], number[6]);
	if (is_atomic(wr.opcode)) {
		wr.wr.atomic.compare_add = number[7];
		wr.wr.atomic.swap = number[8];
	} else {
		wr.imm_data = htonl(number[7]);
	}
	MUST(!(errno = ibv_post_send(qp, &wr, &bad)));
}

static void await_completion(void)
{
	struct ibv_wc wc;
	int found;
	/* The guest has one CPU, and rxe needs it too. */
	while (!(found = ibv_poll_cq(cq, 1, &wc)))
		usleep(1000);
	MUST(found == 1);
	printf("%" PRIu64 " %d %u", wc.wr_id, wc.status, wc.byte_len);
	if (wc.status == IBV_WC_SUCCESS && wc.wc_flags & IBV_WC_WITH_IMM)
		printf(" %u", ntohl(wc.imm_data));
}

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	{ "create", create }, { "connect", connect_to_peer }, { "fill", fill },
	{ "hash", hash },     { "recv", receive },            { "post", post },
	{ "poll", await_completion },
};

int main(int argc, char **argv)
{
	MUST(argc == 2);
	gid_index = atoi(argv[1]);
	context = open_first_device();
	MUST(pd = ibv_alloc_pd(context));
	MUST(memory = aligned_alloc(4096, MEMORY_SIZE));
	MUST(mr = ibv_reg_mr(pd, memory, MEMORY_SIZE, FULL_ACCESS));

	for (char line[256]; fgets(line, sizeof(line), stdin);) {
		for (size_t i = 0; i < LENGTH(word); i++) {
			word[i] = strtok(i ? NULL : line, " \n") ?: "";
			number[i] = strtoull(word[i], NULL, 10);
		}
		size_t i = 0;
		while (strcmp(commands[i].name, word[0]))
			MUST(++i < LENGTH(commands));
		commands[i].run();
		putchar('\n');
		fflush(stdout);
	}
	return 0;
}
