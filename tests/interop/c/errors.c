/*
 * Provokes errors on the first device and prints one line for each thing it observes:
 *
 *   errors GID_INDEX [SCENARIO_PREFIX]
 *
 * It judges nothing. ../expected/ holds what rxe and softib print. QP a is the requester, b the responder.
 */
#define _GNU_SOURCE
#include "errors/bench.h"

#include "errors/refusals.h"
#include "errors/failures.h"
#include "errors/queues.h"
#include "errors/windows.h"

int main(int argc, char **argv)
{
	MUST(argc == 2 || argc == 3);
	const char *prefix = argv[2] ?: "";
	setlinebuf(stdout);
	open_bench(atoi(argv[1]));
	for (size_t i = 0; i < LENGTH(scenarios); i++) {
		scenario = scenarios[i].name;
		if (!scenario || strncmp(scenario, prefix, strlen(prefix)))
			continue;
		a_attr = b_attr = defaults;
		scenarios[i].run();
		finish();
	}
	return 0;
}
