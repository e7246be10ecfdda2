/* The library shares a process with the program: fork, signals, threads and the file system. */

static int count_sockets(void)
{
	int count = 0;
	struct stat status;
	for (int fd = 3; fd < 1024; fd++)
		count += !fstat(fd, &status) && S_ISSOCK(status.st_mode);
	return count;
}

static _Atomic int stopping;

static void *churn(void *unused)
{
	while (!stopping) {
		struct pair p = open_pair();
		moves_data(&p);
		close_pair(&p);
	}
	return unused;
}

/* Another thread is busy in the library, so forks catch it holding locks. */
static void forking(void)
{
	int sockets = count_sockets(), status;
	struct pair p = open_pair();
	union ibv_gid gid = own_gid(p.context);
	pthread_t thread;
	MUST(count_sockets() > sockets);
	MUST(!ibv_fork_init() && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
	MUST(!pthread_create(&thread, NULL, churn, NULL));
	for (int i = 0; i < 30; i++) {
		pid_t child = fork();
		if (child == 0) {
			MUST(count_sockets() == sockets);
			MUST(post_write(&p) != 0 && !ibv_alloc_pd(p.context));
			struct pair own = open_pair();
			union ibv_gid own_address = own_gid(own.context);
			MUST(memcmp(&own_address, &gid, sizeof(gid)));
			close_pair(&p);
			moves_data(&own);
			close_pair(&own);
			exit(0);
		}
		moves_data(&p);
		MUST(waitpid(child, &status, 0) == child && status == 0);
	}
	stopping = 1;
	MUST(!pthread_join(thread, NULL));
	moves_data(&p);
	close_pair(&p);
	MUST(count_sockets() == sockets);
}

/* Each of these would end the process if the library's thread took it. */
static void signals(void)
{
	struct pair p = open_pair();
	int numbers[] = { SIGHUP, SIGINT, SIGUSR1, SIGPIPE, SIGALRM, SIGTERM, SIGRTMIN }, taken;
	for (size_t i = 0; i < LENGTH(numbers); i++) {
		sigset_t set, before;
		sigemptyset(&set);
		sigaddset(&set, numbers[i]);
		MUST(!pthread_sigmask(SIG_BLOCK, &set, &before) && !sigismember(&before, numbers[i]));
		MUST(!kill(getpid(), numbers[i]));
		moves_data(&p);
		usleep(10000);
		MUST(!sigwait(&set, &taken) && taken == numbers[i]);
	}
	close_pair(&p);
}

enum { THREADS = 4, WRITES = 2000 };
static _Atomic int completed;

static void *share_a_qp(void *argument)
{
	struct pair *p = argument;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p->qp);
	for (int posted = 0; completed < THREADS * WRITES;) {
		if (posted < WRITES && posted % 2) {
			posted += !post_write(p);
		} else if (posted < WRITES) {
			ibv_wr_start(qp);
			add_write(p, qp, 1, "shared");
			posted += !ibv_wr_complete(qp);
		}
		struct ibv_wc wc[4];
		int count = ibv_poll_cq(p->cq, LENGTH(wc), wc);
		MUST(count >= 0);
		for (int i = 0; i < count; i++)
			MUST(wc[i].status == IBV_WC_SUCCESS);
		completed += count;
	}
	return NULL;
}

static void threads(void)
{
	struct pair p = open_pair();
	pthread_t sharing[THREADS], churning;
	MUST(!pthread_create(&churning, NULL, churn, NULL));
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_create(&sharing[i], NULL, share_a_qp, &p));
	for (int i = 0; i < THREADS; i++)
		MUST(!pthread_join(sharing[i], NULL));
	stopping = 1;
	MUST(!pthread_join(churning, NULL) && completed == THREADS * WRITES);
	close_pair(&p);
}

static const char *first_line(const char *folder, const char *file)
{
	static char line[128];
	char path[512];
	snprintf(path, sizeof(path), "%s/%s", folder, file);
	FILE *stream = fopen(path, "r");
	MUST(stream && fgets(line, sizeof(line), stream) && !fclose(stream));
	return line;
}

/* sysfs agrees with the verbs, even when it is read before the device is opened. */
static void sysfs(void)
{
	const char *folder = "/sys/class/infiniband/softib0";
	char text[128];
	union ibv_gid listed;
	MUST(sscanf(first_line(folder, "ports/1/gids/3"), "%127s", text) == 1);
	MUST(inet_pton(AF_INET6, text, &listed) == 1);

	struct pair p = open_pair();
	union ibv_gid gid = own_gid(p.context);
	MUST(!memcmp(&listed, &gid, sizeof(gid)) && !strcmp(p.context->device->ibdev_path, folder));
	MUST(!strcmp(first_line(folder, "ports/1/gid_attrs/types/1"), "RoCE v2\n"));
	MUST(!strcmp(first_line(p.context->device->dev_path, "ibdev"), "softib0\n"));

	struct stat status;
	snprintf(text, sizeof(text), "/dev/infiniband/%s", p.context->device->dev_name);
	MUST(!stat(text, &status) && S_ISCHR(status.st_mode) && !access(text, R_OK | W_OK));
	MUST(stat("/sys/class/infiniband/rxe0", &status) == -1 && errno == ENOENT);
	close_pair(&p);
}
