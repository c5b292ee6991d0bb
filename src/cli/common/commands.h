/* The commands. Each takes the arguments after its name, and returns the exit status. */
#pragma once

int command_run(int count, char **words);
int command_check(int count, char **words);
int command_status(int count, char **words);
int command_explain(int count, char **words);
int command_deploy(int count, char **words);
int command_stop(int count, char **words);
int command_bench(int count, char **words);
int command_tune(int count, char **words);
int command_simulate(int count, char **words);
int command_balancer(int count, char **words);
