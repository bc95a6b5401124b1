#include "check.h"

static void strided(void) {
    static int box = -1;
    shmem_team_t evens, backwards, found;
    shmem_team_config_t config = {3};
    shmem_ctx_t ctx;
    int count = (npes + 1) / 2;
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, count, &config, SHMEM_TEAM_NUM_CONTEXTS, &evens));
    CHECK(!!shmem_team_split_strided(evens, count - 1, -1, count, NULL, 0, &backwards) == me % 2);
    if (me % 2) {
        CHECK(evens == SHMEM_TEAM_INVALID && backwards == SHMEM_TEAM_INVALID);
        CHECK(shmem_team_my_pe(evens) == -1 && shmem_team_n_pes(evens) == -1);
        CHECK(shmem_team_create_ctx(evens, 0, &ctx) && ctx == SHMEM_CTX_INVALID);
        CHECK(shmem_ctx_get_team(ctx, &found) && found == SHMEM_TEAM_INVALID);
    } else {
        config.num_contexts = 0;
        CHECK(!shmem_team_get_config(evens, SHMEM_TEAM_NUM_CONTEXTS, &config) && config.num_contexts == 3);
        CHECK(shmem_team_my_pe(evens) == me / 2 && shmem_team_my_pe(backwards) == count - 1 - me / 2);
        CHECK(shmem_team_translate_pe(backwards, 0, evens) == count - 1);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 1, evens) == -1);
        CHECK(!shmem_team_create_ctx(backwards, 0, &ctx));
        CHECK(!shmem_ctx_get_team(ctx, &found) && found == backwards);
        /* A context numbers PEs as its team does. */
        shmem_ctx_int_p(ctx, &box, me, me / 2);
        shmem_ctx_quiet(ctx);
        CHECK(!shmem_sync(backwards) && box == 2 * (count - 1) - me);
        CHECK(shmem_team_ptr(backwards, &box, shmem_team_my_pe(backwards)) == &box);
    }
    shmem_ctx_destroy(ctx);
    shmem_team_destroy(backwards);
    shmem_team_destroy(evens);

    int invalid[][3] = {{0, 1, 0}, {0, 1, npes + 1}, {-1, 1, 1}, {npes, 1, 1}, {0, 0, 2}, {0, -1, 2}, {0, 1 << 30, 5}};
    for (int i = 0; i < 7; i++) {
        found = SHMEM_TEAM_WORLD;
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, invalid[i][0], invalid[i][1], invalid[i][2], NULL, 0, &found));
        CHECK(found == SHMEM_TEAM_INVALID);
    }
}

static void grids(void) {
    static int mine, sum;
    shmem_team_t row, column;
    mine = me;
    for (int width = 1; width <= npes + 1; width++) {
        int across = 0, down = 0;
        for (int pe = 0; pe < npes; pe++) {
            across += pe / width == me / width ? pe : 0;
            down += pe % width == me % width ? pe : 0;
        }
        CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, width, NULL, 0, &row, NULL, 0, &column));
        CHECK(shmem_team_my_pe(row) == me % width && shmem_team_my_pe(column) == me / width);
        CHECK(!shmem_sum_reduce(row, &sum, &mine, 1) && sum == across);
        CHECK(!shmem_sum_reduce(column, &sum, &mine, 1) && sum == down);
        shmem_team_destroy(row);
        shmem_team_destroy(column);
    }
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 0, NULL, 0, &row, NULL, 0, &column));
}

void check_teams(void) {
    strided();
    grids();
}
