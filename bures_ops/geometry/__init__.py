"""Transport maps, geodesics, barycentres and distance matrices of covariances."""
