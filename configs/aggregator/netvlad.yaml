name: netvlad # its options are in the recipe: clusters, sides, max_dim, init and init_ratio
